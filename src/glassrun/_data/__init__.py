"""Problems, their kinds, vocabularies and datagen. Nothing here imports torch."""
