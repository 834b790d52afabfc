"""The parts of every_feature.py and speculation.py."""
