import com.google.common.eventbus.AllowConcurrentEvents;
import com.google.common.eventbus.EventBus;
import com.google.common.eventbus.Subscribe;
import com.lmax.disruptor.EventHandler;
import com.lmax.disruptor.YieldingWaitStrategy;
import com.lmax.disruptor.dsl.Disruptor;
import com.lmax.disruptor.dsl.ProducerType;
import com.lmax.disruptor.util.DaemonThreadFactory;
import com.sun.management.OperatingSystemMXBean;
import java.lang.management.ManagementFactory;
import java.util.ArrayList;
import java.util.Scanner;

/** Answers each line of input with a number: a lap's nanoseconds, or the CPU time used so far. */
public class Peers {
  static final class Tick {
    long key, value, third, fourth;

    Tick set(long n) {
      key = n % 64;
      value = third = fourth = n;
      return this;
    }
  }

  public static final class Sum implements EventHandler<Tick> {
    // Padded, so that two consumers do not share a cache line.
    final long[] total = new long[32];

    @Subscribe
    @AllowConcurrentEvents
    public void add(Tick tick) {
      total[16] += tick.value;
    }

    @Override
    public void onEvent(Tick tick, long sequence, boolean endOfBatch) {
      add(tick);
    }
  }

  static Runnable stop = () -> {};

  static long guava(Sum[] sums, long events) {
    var bus = new EventBus();
    for (var sum : sums) bus.register(sum);
    long start = System.nanoTime();
    for (long n = 1; n <= events; n++) bus.post(new Tick().set(n));
    return System.nanoTime() - start;
  }

  static long lmax(Sum[] sums, int publishers, long events) throws InterruptedException {
    var disruptor =
        new Disruptor<>(Tick::new, 1024, DaemonThreadFactory.INSTANCE, ProducerType.MULTI, new YieldingWaitStrategy());
    disruptor.handleEventsWith(sums);
    var ring = disruptor.start();
    stop = disruptor::halt;
    var threads = new ArrayList<Thread>();
    long start = System.nanoTime();
    for (int publisher = 1; publisher <= publishers; publisher++) {
      long first = publisher;
      var thread = new Thread(() -> {
        for (long n = first; n <= events; n += publishers) {
          long slot = ring.next();
          ring.get(slot).set(n);
          ring.publish(slot);
        }
      });
      thread.start();
      threads.add(thread);
    }
    for (var thread : threads) thread.join();
    while (ring.getMinimumGatingSequence() < events - 1) Thread.yield();
    return System.nanoTime() - start;
  }

  static long lap(String[] request) throws InterruptedException {
    var sums = new Sum[Integer.parseInt(request[1])];
    java.util.Arrays.setAll(sums, index -> new Sum());
    long events = Long.parseLong(request[3]);
    long nanos = request[0].equals("guava") ? guava(sums, events) : lmax(sums, Integer.parseInt(request[2]), events);
    for (var sum : sums) {
      if (sum.total[16] != events * (events + 1) / 2) throw new AssertionError("a checksum is wrong");
    }
    return nanos;
  }

  public static void main(String[] args) throws InterruptedException {
    var system = (OperatingSystemMXBean) ManagementFactory.getOperatingSystemMXBean();
    var input = new Scanner(System.in);
    while (input.hasNextLine()) {
      var request = input.nextLine().split(" ");
      if (request[0].equals("stop")) stop.run();
      System.out.println(request.length == 1 ? system.getProcessCpuTime() : lap(request));
    }
  }
}
