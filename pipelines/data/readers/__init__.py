"""One module for each kind of dataset, and what they share. Nothing here unpickles."""
