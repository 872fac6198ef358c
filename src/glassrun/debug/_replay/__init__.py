"""Takes a run's steps again, outside its directory."""
