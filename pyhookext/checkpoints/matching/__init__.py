"""Finding the weights in a file, and which tensor of the model each one belongs to."""
