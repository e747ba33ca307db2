"""Linear layers whose weights stay quantized in memory, by integer dot products.

panels.py       how a matrix's codes and scales lie in memory
activations.py  rounds a layer's input to int8, with a scale for every 32 values of a row
unpacking.py    reads a block of a panel into registers, whatever its layout
dots.py         each CPU's way to multiply bytes
prefetching.py  asks memory for the weights before they are needed
products.py     puts those together as the kernel for one panel
matrices.py     packs a matrix, and lists each panel's kernel
linear.py       the linear layer, which calls that kernel for each panel

Integer sums are exact, and a row's groups are added in order. So its result is the same in any batch.
"""
