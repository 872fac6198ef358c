"""The model `table_net`: numbers, categories, dates and text, side by side."""
