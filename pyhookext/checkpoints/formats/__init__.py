"""From a path or a file object to the plain data in it.

Torch's own loader cannot do this without running code: with `weights_only` it refuses whole
models, NumPy values and most Python 2 files, its list of allowed classes is process-wide, and it
hands TorchScript to the compiler. So the containers are read here, and safetensors by its library.
"""
