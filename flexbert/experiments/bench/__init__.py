"""`flexbert bench`: measuring this device. It needs neither Composer nor the hub."""
