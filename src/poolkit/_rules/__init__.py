"""The arithmetic of each reduction and gradient, written once for every schedule and device."""
