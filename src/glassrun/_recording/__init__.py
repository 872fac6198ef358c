"""Records a script that knows nothing of glassrun, and takes its steps again."""
