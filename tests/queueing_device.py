class QueueingDevice:
    """Stands in for a GPU: launching takes the host no time, and the work is done in order."""

    def __init__(self):
        self.host_time = self.busy_until = 0.0
        self.waits = 0

    def launch(self, seconds):
        self.busy_until = self.mark() + seconds

    def sleep(self, seconds):
        self.host_time += seconds

    def mark(self):
        return max(self.host_time, self.busy_until)

    def synchronize(self):
        waited = self.mark() - self.host_time
        self.waits += waited > 0
        self.host_time = self.mark()
        return waited

    def has_reached(self, mark):
        return mark <= self.host_time

    def seconds_between(self, start, end):
        assert end <= self.host_time, "read before the device got there"
        return end - start
