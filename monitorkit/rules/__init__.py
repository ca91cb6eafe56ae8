"""Conditions, decided on the device, and the actions that follow from them."""
