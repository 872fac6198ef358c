"""`glassrun record`: watches a script as it runs, and keeps what a replay will need."""
