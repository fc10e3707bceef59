import java.util.concurrent.Executors;
import java.util.concurrent.Phaser;
import java.util.concurrent.TimeUnit;

/** Two ways in which a JVM never ends. The argument chooses one. */
public final class Hangs {
    private static final Phaser BOTH_HOLD_ONE = new Phaser(2);

    private Hangs() {}

    private static void lockBoth(Object first, Object second) {
        synchronized (first) {
            System.out.println("locked the " + first);
            BOTH_HOLD_ONE.arriveAndAwaitAdvance();
            synchronized (second) {
                System.out.println("locked the " + second);
            }
        }
    }

    public static void main(String[] arguments) {
        if (arguments[0].equals("deadlock")) {
            new Thread(() -> lockBoth("index", "cache")).start();
            lockBoth("cache", "index");
        } else {
            Runnable checkMemory = Runtime.getRuntime()::freeMemory;
            Executors.newScheduledThreadPool(2).scheduleAtFixedRate(checkMemory, 0, 100, TimeUnit.MILLISECONDS);
            throw new IllegalStateException("the reference has no index");
        }
    }
}
