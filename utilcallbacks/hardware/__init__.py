"""What the GPU's driver and the operating system report. No framework is imported here.

Each folder in this package is one GPU vendor, behind the interface in `backend`. The modules
beside them are vendor-neutral.
"""
