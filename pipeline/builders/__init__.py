"""From a checked config to the model, loss and data that the engine trains."""
