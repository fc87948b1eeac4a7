"""Graph passes that every back end uses. Each changes the graph in place."""
