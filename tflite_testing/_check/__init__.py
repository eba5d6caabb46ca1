"""The one pipeline that checks a model on a device, and the verdict on its findings."""
