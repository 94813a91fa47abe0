"""Is training on the GPU, and why is it slow?"""
