"""Any GPU that has a Vulkan driver."""
