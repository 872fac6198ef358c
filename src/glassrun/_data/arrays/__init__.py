"""Files of arrays, and TFRecords that others wrote, as problems."""
