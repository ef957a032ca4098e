"""What can hold a call back: one file for each kind of limit. ``protocol`` says what they all offer."""
