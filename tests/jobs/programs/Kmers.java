import java.util.HashMap;
import java.util.Map;
import java.util.Random;

/** Counts the 8-mers of random reads for 14 s. */
public final class Kmers {
    private Kmers() {}

    public static void main(String[] arguments) {
        Map<String, Integer> counts = new HashMap<>();
        Random random = new Random(1);
        long start = System.nanoTime();
        while (System.nanoTime() - start < 14_000_000_000L) {
            StringBuilder read = new StringBuilder();
            random.ints(150, 0, 4).forEach(base -> read.append("ACGT".charAt(base)));
            for (int at = 0; at + 8 <= read.length(); at++) {
                counts.merge(read.substring(at, at + 8), 1, Integer::sum);
            }
        }
        System.out.println(counts.size() + " k-mers");
    }
}
