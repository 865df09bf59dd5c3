"""What a model's Python code can read: finding it, noticing changes to it, and putting it back."""

from sg.python_state.keeping import kept_python_state
from sg.python_state.snapshot import Change, PythonState

__all__ = ["Change", "PythonState", "kept_python_state"]
