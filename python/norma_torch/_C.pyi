"""The arguments are those of `call.hpp`. Each function gives y, or y and the sum, or None for PyTorch's operations."""

from typing import Any

def norm(*arguments: Any, **keywords: Any) -> Any: ...
def try_norm(*arguments: Any, **keywords: Any) -> Any:
    """As `norm`, but also None for arguments that Norma refuses."""
