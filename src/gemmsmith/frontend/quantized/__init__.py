"""`QuantizedTensor`, a tensor that holds codes and scales.

`tensor.py` has the class, `stored.py` converts a checkpoint's parts, `views.py` cuts one without requantising,
`rules.py` says which of PyTorch's operations keep it quantised, and `readonly.py` handles all the others.
`writes.py` has `copy_`, `joining.py` has `cat` and `stack`, `pickling.py` the pickled form, and `shard.py` a rank's
part of one.
"""

from gemmsmith.frontend.quantized import joining, pickling, rules  # noqa: F401  # Importing them registers handlers.
from gemmsmith.frontend.quantized.tensor import Form, QuantizedTensor, is_plain, parts_of, wrap_parts

__all__ = ["Form", "QuantizedTensor", "is_plain", "parts_of", "wrap_parts"]
