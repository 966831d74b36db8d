"""From labelled images to augmented batches on the device."""
