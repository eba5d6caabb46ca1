"""Source models: GraphDefs, SavedModels and Keras files, loaded and run on TensorFlow."""
