"""Speech from Flite's synthesizer, so that no recording has to be kept or fetched."""

import subprocess

# Read aloud, it takes just under 30 s.
PASSAGE = (
    "The train left the station early in the morning, and most of the passengers were still "
    "asleep. The old man by the window opened his newspaper and began to read about the weather. "
    "It had been raining for three days, and the river was higher than anyone could remember. "
    "When they reached the bridge, the driver slowed down and looked carefully at the water. "
    "Then the sun came out from behind the clouds, and the children started to sing."
)


def speak(text, path):
    """Writes a WAV file of 16-bit samples, 16,000 in a second."""
    subprocess.run(["flite", "-voice", "rms", "-t", text, "-o", path], check=True)
    return path
