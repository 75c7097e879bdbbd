"""The one form in which figures leave the device: the record, its merge and its codec."""
