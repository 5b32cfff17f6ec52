"""A folder for each study: its sweep files, its own task in `task.py`, and the method that it measures.

The methods know nothing of trials and import nothing from the folders above, so the model tasks can offer them too.
"""
