"""What task locks, the scheduler and serial queues share. ``protocol`` says what each must offer to a worker."""
