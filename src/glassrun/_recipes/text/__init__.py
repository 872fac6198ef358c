"""Language models, translation models, and the problems that they train on."""
