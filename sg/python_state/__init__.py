"""What a model's Python code can read: finding it, noticing changes to it, and putting it back."""

from sg.python_state.snapshot import Change, PythonState, kept_python_state

__all__ = ["Change", "PythonState", "kept_python_state"]
