# The engine chooses for the device.
{}
