"""The memory of each part of the music model ACE-Step 1.5."""
