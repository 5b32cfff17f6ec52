"""One process a trial: the warm server, the fork, the watchdog, and the status of a process that died."""
