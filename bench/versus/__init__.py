"""The parts of versus_llama.py."""
