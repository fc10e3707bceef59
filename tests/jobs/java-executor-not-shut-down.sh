#!/bin/bash
# The main thread of a JVM throws, and its executor keeps it alive with a heartbeat in the log.
#
# label: hung
# kind: repeating
# cause: main-ended
# needs: default-jdk-headless
# hangs-after: 8

cat >Driver.java <<'JAVA'
import java.util.concurrent.*;
import java.util.logging.Logger;

public class Driver {
    public static void main(String[] arguments) {
        Logger log = Logger.getLogger("driver");
        Executors.newScheduledThreadPool(1)
            .scheduleAtFixedRate(() -> log.info("heartbeat sent"), 0, 500, TimeUnit.MILLISECONDS);
        throw new IllegalStateException("no such partition");
    }
}
JAVA
exec java Driver.java
