"""What the commands and the API return: one module for each result, with the words that show it."""

from bevel.results.comparison import DEFAULT_TOLERANCE, Comparison, Difference
from bevel.results.profile import Profile
from bevel.results.profile_rows import ProfileRow
from bevel.results.quantization import LayerError, Quantization, QuantizationErrors
from bevel.results.timing import Decoding, Timing
from bevel.results.tuning import Tuning
from bevel.results.weight_quantization import KeptWeight, QuantizedWeight, WeightQuantization

__all__ = [
    "DEFAULT_TOLERANCE",
    "Comparison",
    "Decoding",
    "Difference",
    "KeptWeight",
    "LayerError",
    "Profile",
    "ProfileRow",
    "Quantization",
    "QuantizationErrors",
    "QuantizedWeight",
    "Timing",
    "Tuning",
    "WeightQuantization",
]
