"""What every layer shares: errors, safe files and the data order."""
