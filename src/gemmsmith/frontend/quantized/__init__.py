"""`QuantizedTensor`, a tensor that holds codes and scales.

`tensor.py` has the class, `stored.py` converts a checkpoint's parts, `views.py` cuts one without requantising,
`rules.py` says which of PyTorch's operations keep it quantised, and `readonly.py` handles all the others.
`shard.py` has a rank's part of one.
"""

from gemmsmith.frontend.quantized import rules as rules  # Importing it registers them.
from gemmsmith.frontend.quantized.tensor import Form, QuantizedTensor, is_plain, parts_of, wrap_parts

__all__ = ["Form", "QuantizedTensor", "is_plain", "parts_of", "wrap_parts"]
