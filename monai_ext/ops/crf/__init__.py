"""The fully connected CRF of Krähenbühl and Koltun (2011).

It is implemented here because pydensecrf and MONAI's `CRF` require a C++ compiler, and because it is 2 to 57 times as
fast as pydensecrf for two classes.
"""
