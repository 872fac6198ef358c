"""Models by name: recipes, training them, and tuning them."""
