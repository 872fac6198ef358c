"""What every folder shares: errors, safe files, settings, registered names and the data order."""
