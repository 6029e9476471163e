// A user's session with Google's Go client. Its argument is the emulator's URL.
package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"math/rand"
	"os"
	"reflect"

	"cloud.google.com/go/storage"
	"google.golang.org/api/option"
)

var ctx = context.Background()

func must[T any](value T, err error) T {
	check(err, nil)
	return value
}

func check(actual, expected any) {
	if !reflect.DeepEqual(actual, expected) {
		panic(fmt.Sprintf("expected %.200v, got %.200v", expected, actual))
	}
}

func write(object *storage.ObjectHandle, data []byte) error {
	writer := object.NewWriter(ctx)
	writer.ChunkSize = 256 << 10
	writer.Write(data)
	return writer.Close()
}

func read(object *storage.ObjectHandle, offset, length int64) []byte {
	return must(io.ReadAll(must(object.NewRangeReader(ctx, offset, length))))
}

func main() {
	endpoint := option.WithEndpoint(os.Args[1] + "/storage/v1/")
	client := must(storage.NewClient(ctx, endpoint, option.WithoutAuthentication()))
	bucket := client.Bucket("bucket")
	large, small := bucket.Object("large"), bucket.Object("dir/a b+c.txt")

	data := make([]byte, 1_000_003)
	rand.Read(data)
	check(write(large, data), nil)
	check(write(small, []byte("small")), nil)
	check(write(small.If(storage.Conditions{DoesNotExist: true}), nil) != nil, true)
	check(bytes.Equal(read(large, 0, -1), data), true)
	check(read(large, 5, 5), data[5:10])

	must(bucket.Object("joined").ComposerFrom(small, small).Run(ctx))
	must(bucket.Object("copy").CopierFrom(bucket.Object("joined")).Run(ctx))
	check(string(read(bucket.Object("copy"), 0, -1)), "smallsmall")
	metadata := map[string]string{"k": "v"}
	check(must(large.Update(ctx, storage.ObjectAttrsToUpdate{Metadata: metadata})).Metadata, metadata)
	check(must(bucket.Objects(ctx, &storage.Query{Prefix: "j"}).Next()).Size, int64(10))

	check(large.ACL().Set(ctx, storage.AllUsers, storage.RoleReader), nil)
	rules := must(large.ACL().List(ctx))
	check(rules[len(rules)-1].Entity, storage.AllUsers)
	policy := must(bucket.IAM().Policy(ctx))
	policy.Add("allUsers", "roles/storage.objectViewer")
	check(bucket.IAM().SetPolicy(ctx, policy), nil)
	check(must(bucket.IAM().Policy(ctx)).HasRole("allUsers", "roles/storage.objectViewer"), true)

	for _, name := range []string{"large", "dir/a b+c.txt", "joined", "copy"} {
		check(bucket.Object(name).Delete(ctx), nil)
	}
	_, err := large.Attrs(ctx)
	check(err, storage.ErrObjectNotExist)
	check(write(bucket.Object("done"), []byte("go")), nil)
}
