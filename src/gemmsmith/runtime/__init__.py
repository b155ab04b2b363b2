"""Binds programs to tensors and runs them: the cache, the settings, executables and tuning."""
