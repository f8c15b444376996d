// The peer's side of the discovery benchmarks: etcd's own client, and its own lock.
//
//	etcd_client ENDPOINT watchers|contenders COUNT
//
// It prints the seconds that the work takes, as benches/src/compare/discovery.rs does for ours.
package main

import (
	"context"
	"fmt"
	"os"
	"sort"
	"strconv"
	"sync"
	"time"

	"go.etcd.io/etcd/clientv3"
	"go.etcd.io/etcd/clientv3/concurrency"
)

const changes = 21
const turns = 2000

var background = context.Background()

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func connect() *clientv3.Client {
	return must(clientv3.New(clientv3.Config{Endpoints: os.Args[1:2]}))
}

// The median time from the start of a registration until the last watcher has it.
func watchers(count int) time.Duration {
	var seen sync.WaitGroup
	for range make([]int, count) {
		events := connect().Watch(background, "name/", clientv3.WithPrefix(), clientv3.WithCreatedNotify())
		<-events
		go func() {
			for response := range events {
				seen.Add(-len(response.Events))
			}
		}()
	}
	writer := connect()
	lease := clientv3.WithLease(must(writer.Grant(background, 600)).ID)
	times := make([]time.Duration, changes)
	for change := range times {
		time.Sleep(100 * time.Millisecond)
		seen.Add(count)
		started := time.Now()
		must(writer.Put(background, fmt.Sprint("name/", change), "host:7000", lease))
		seen.Wait()
		times[change] = time.Since(started)
	}
	sort.Slice(times, func(a, b int) bool { return times[a] < times[b] })
	return times[changes/2]
}

// The time for all turns at one lock.
func contenders(count int) time.Duration {
	var done sync.WaitGroup
	locks := make([]*concurrency.Mutex, count)
	for index := range locks {
		locks[index] = concurrency.NewMutex(must(concurrency.NewSession(connect())), "lock")
	}
	started := time.Now()
	for _, lock := range locks {
		done.Add(1)
		go func(lock *concurrency.Mutex) {
			for range make([]int, turns/count) {
				must(0, lock.Lock(background))
				must(0, lock.Unlock(background))
			}
			done.Done()
		}(lock)
	}
	done.Wait()
	return time.Since(started)
}

func main() {
	work := map[string]func(int) time.Duration{"watchers": watchers, "contenders": contenders}
	fmt.Println(work[os.Args[2]](must(strconv.Atoi(os.Args[3]))).Seconds())
}
