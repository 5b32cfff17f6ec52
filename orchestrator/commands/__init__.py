"""What each command does, apart from parsing and printing. The command line and the library both call these."""
