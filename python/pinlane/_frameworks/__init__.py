"""What the modules for fastai, pytorch-frame, Accelerate and Transformers are made of."""
