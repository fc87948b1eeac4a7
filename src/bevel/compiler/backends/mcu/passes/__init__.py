"""Graph passes that save a microcontroller's memory and instructions."""
