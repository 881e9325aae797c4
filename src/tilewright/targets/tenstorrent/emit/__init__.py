"""A TTNN program as Python that needs only ttnn, torch and safetensors."""
