"""Mixed precision: casting, loss scaling, and emulation where the hardware is missing."""
