"""Image classification: four data sets and a convolutional network."""
