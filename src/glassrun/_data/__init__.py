"""Problems, their kinds, and the datagen that writes them as records."""
